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

// nvcc 12.8 has no family targets, only sm_100a and sm_120a.
#if !defined(__CUDA_ARCH_FEAT_SM100_ALL) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 != 10
#define GEMCUT_NO_TCGEN05_BLOCKSCALE_MMA
#endif

#if !defined(__CUDA_ARCH_FEAT_SM120_ALL) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 != 12
#define GEMCUT_NO_WARP_BLOCKSCALE_MMA
#endif

#endif
