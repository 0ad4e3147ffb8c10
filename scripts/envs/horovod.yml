# The real Horovod, for the benchmark.
channels: [conda-forge]
dependencies:
  - horovod=0.28.1=cpu_mpi_mpich*
  - pytorch=2.1.*=cpu*
  - tensorflow=2.15.*=cpu*
  - numpy<2
