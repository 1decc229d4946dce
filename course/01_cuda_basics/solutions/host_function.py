extension = build_extension("""
at::Tensor silu(at::Tensor x) {
  TORCH_CHECK(x.scalar_type() == at::kFloat, "silu needs float32, not ", x.scalar_type());
  x = x.contiguous();  // The loop and the kernel know nothing of strides.
  at::Tensor out = at::empty(x.sizes(), x.options());
  const float* from = x.data_ptr<float>();
  float* to = out.data_ptr<float>();
#ifdef WITH_CUDA
  if (x.is_cuda()) {
    c10::cuda::CUDAGuard guard(x.device());  // Launch on the GPU that holds x.
    launch_silu(from, to, x.numel(), c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return out;
  }
#endif
  TORCH_CHECK(x.is_cpu(), "silu was built without support for ", x.device());
  for (int64_t i = 0; i < x.numel(); ++i) to[i] = from[i] / (1.0f + std::exp(-from[i]));
  return out;
}
""")
