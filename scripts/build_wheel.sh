#!/bin/sh
# Builds dist/*.whl for manylinux2014, and the sdist. `make wheel` provides the tools.
set -eu

toolchain=$PWD/.envs/manylinux/bin/x86_64-conda-linux-gnu
work=build/wheel
rm -rf $work dist

# The wheel is built from the sdist, which proves that the sdist is complete. The C++ library of
# manylinux2014 predates C++17, so a newer one is linked in, and kept apart from the frameworks'.
CC=$toolchain-gcc CXX=$toolchain-g++ \
  LDFLAGS='-static-libstdc++ -Wl,--exclude-libs,ALL -Wl,-Bsymbolic' \
  python -m build --no-isolation --outdir $work/built

# This compiler writes its own folder into each library's search path.
wheel unpack --dest $work $work/built/*.whl
patchelf --remove-rpath $work/roundel-*/roundel/*.so
wheel pack --dest-dir $work $work/roundel-*

auditwheel repair --plat manylinux2014_x86_64 --only-plat --wheel-dir dist $work/*.whl
mv $work/built/*.tar.gz dist
