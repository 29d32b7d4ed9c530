// The loss of one layer, for a batch of any size.
func.func @main(%w: tensor<16x4xf32> loc("w"), %x: tensor<?x16xf32> loc("x")) -> tensor<f32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %y = stablehlo.dot %x, %w : (tensor<?x16xf32>, tensor<16x4xf32>) -> tensor<?x4xf32>
  %a = stablehlo.tanh %y : tensor<?x4xf32>
  %loss = stablehlo.reduce(%a init: %zero) applies stablehlo.add across dimensions = [0, 1]
    : (tensor<?x4xf32>, tensor<f32>) -> tensor<f32>
  return %loss : tensor<f32>
}
