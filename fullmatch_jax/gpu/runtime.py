"""XLA's options for a loop of steps on one NVIDIA GPU."""

# XLA leaves convolutions and loops out of its CUDA graphs by default. The host then
# launches each convolution, and reads the loop's counter back after every step.
ONE_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,"
        "CONVOLUTION,WHILE"
    ),
    "xla_gpu_command_buffer_unroll_loops": True,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}
