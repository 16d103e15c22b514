# The H100's table, with the H200's memory and its data sheet's 1.4 times the memory bandwidth. Nothing was measured.
name: H200
memory_gb: 141
peak_tflops: 989
matmul_tflops: {bf16: 650, fp8: 1000, fp32: 50}
attention_tflops: {flash2: 290, flash3: 480}
layer_elementwise_ms: 2.1
memory_gb_per_second: 3500
kernel_microseconds: 3
gpus_per_node: 8
pair_gb_per_second: 230
node_gb_per_second: 310
network_gb_per_second: 45
latency_microseconds: 15
