// The macros that keep a kernel out of the code for GPUs that lack its instructions. DEVICES.toml says
// which kind of instruction each one stands for. The host's pass sees every kernel.
#pragma once

#ifdef __CUDA_ARCH__

#if __CUDA_ARCH__ < 800
#define GEMCUT_NO_WARP_BF16_MMA
#endif

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#define GEMCUT_NO_WGMMA
#define GEMCUT_NO_WGMMA_FP8
#endif

#endif
