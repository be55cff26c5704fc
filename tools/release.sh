#!/usr/bin/env bash
# Makes the sdist and the wheel in dist/. It needs micromamba and Python, but no GPU, toolkit or torch.
#
#   CUDA="13.0" ARCHS="9.0" make wheel    # a smaller wheel: one toolkit, these GPUs alone
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/build/tools stage=$PWD/build/release machine=$(uname -m)
glibc=2.28 # torch's own floor
oldest_jaxlib=0.6.2 # its headers serve later releases; theirs do not serve it
most_bytes=60000000

if [ ! -e "$tools/python/ready" ]; then
  "${PYTHON:-python3}" -m venv --clear "$tools/python"
  "$tools/python/bin/pip" install --quiet auditwheel build filelock patchelf
  "$tools/python/bin/pip" install --quiet --no-deps "jaxlib==$oldest_jaxlib" 'nvidia-cutlass==4.2.*'
  touch "$tools/python/ready"
fi
export PATH=$tools/python/bin:$PATH
unset PYTHONPATH GEMCUT_BUILD_CUDA

# The wheel is made from the sdist, which shows that the sdist is whole.
rm -rf "$stage"
python -m build --quiet --sdist --outdir "$stage"
mkdir "$stage/source"
tar -xzf "$stage"/gemcut-*.tar.gz -C "$stage/source" --strip-components=1
cores=$stage/source/src/gemcut/lib

for cuda in ${CUDA:-12.9 13.0}; do
  toolkit=$tools/cuda-$cuda
  if [ ! -x "$toolkit/bin/nvdisasm" ]; then
    sysroot=sysroot_linux-${machine/x86_64/64}
    micromamba create --quiet --yes --prefix "$toolkit" --channel conda-forge "$sysroot=$glibc" \
      "cuda-nvcc=$cuda" "cuda-cuobjdump=$cuda" "cuda-nvdisasm=$cuda"
  fi
  # conda's g++ links against that glibc. Its libstdc++ is newer than most systems', so it is linked in.
  # Its built-in specs lack the rpath into the toolkit that its installed ones add.
  compiler=$toolkit/bin/$machine-conda-linux-gnu-g++
  "$compiler" -dumpspecs >"$toolkit/specs"
  NVCC_CCBIN=$compiler NVCC_PREPEND_FLAGS="-Xcompiler=-static-libstdc++,-static-libgcc,-specs=$toolkit/specs" \
    PYTHONPATH=$stage/source/src python -B -m gemcut.build --core --cuda-home "$toolkit" ${ARCHS:+--archs "$ARCHS"}
  PATH=$toolkit/bin:$PATH python tools/check_code.py "$cores/cu${cuda%%.*}/libgemcut_core.so"
done

python - "$cores" <<'END'
import json, pathlib, sys
for manifest in pathlib.Path(sys.argv[1]).glob("*/core.json"):
    if left_out := json.loads(manifest.read_text())["left_out"]:
        sys.exit(f"a release has every part, and {manifest} lacks these: {left_out}")
END
cp "$tools"/python/lib/*/site-packages/nvidia_cutlass-*.dist-info/licenses/LICENSE.txt "$stage/source/LICENSE.cutlass"

python -m build --quiet --wheel --outdir "$stage/plain" "$stage/source"
# It grants the tag only if the libraries need nothing that such a system lacks.
auditwheel repair --only-plat --plat "manylinux_${glibc/./_}_$machine" --wheel-dir "$stage" "$stage"/plain/*.whl
bytes=$(stat -c %s "$stage"/*.whl)
[ "$bytes" -lt $most_bytes ] || { echo "the wheel has $bytes bytes, and may have $most_bytes" >&2; exit 1; }
mkdir -p dist
mv "$stage"/*.whl "$stage"/*.tar.gz dist/
ls -l dist
