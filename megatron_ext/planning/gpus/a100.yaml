# An A100 SXM of 80 GB, at about three quarters of its data sheet's rates. Nothing was measured.
name: A100
memory_gb: 80
peak_tflops: 312
matmul_tflops: {bf16: 235, fp32: 15}
attention_tflops: {flash2: 170}
layer_elementwise_ms: 4.8
memory_gb_per_second: 1500
kernel_microseconds: 3
gpus_per_node: 8
pair_gb_per_second: 150
node_gb_per_second: 210
network_gb_per_second: 22
latency_microseconds: 15
