# A compiler that links against glibc 2.17, as manylinux2014 asks. For x86-64.
channels: [conda-forge]
dependencies:
  - gcc_impl_linux-64=13
  - gxx_impl_linux-64=13
  - sysroot_linux-64=2.17
