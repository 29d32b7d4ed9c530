func.func @main(%x: tensor<4096x1024xbf16>, %w: tensor<1024x2048xbf16>) -> tensor<4096x2048xbf16> {
  %0 = stablehlo.custom_call @tpu_custom_call(%x, %w) {kernel_name = "fused_matmul"}
    : (tensor<4096x1024xbf16>, tensor<1024x2048xbf16>) -> tensor<4096x2048xbf16>
  %1 = stablehlo.custom_call @rms_norm(%0) : (tensor<4096x2048xbf16>) -> tensor<4096x2048xbf16>
  return %1 : tensor<4096x2048xbf16>
}
