# An H100 SXM in nodes of 8. These are round figures from published measurements, kept fixed so that estimates stay
# comparable. `make gpu-check` writes a table like this one from your own GPUs.
name: H100
memory_gb: 80
peak_tflops: 989
matmul_tflops: {bf16: 650, fp8: 1000, fp32: 50}
attention_tflops: {flash2: 290, flash3: 480}
layer_elementwise_ms: 2.9
memory_gb_per_second: 2500
kernel_microseconds: 3
gpus_per_node: 8
pair_gb_per_second: 230
node_gb_per_second: 310
network_gb_per_second: 45
latency_microseconds: 15
