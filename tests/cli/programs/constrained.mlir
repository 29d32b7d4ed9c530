// The layers of mlp.mlir, with a constraint between them that moves an axis to the batch.
module {
  sdy.mesh @mesh = <["data"=2, "model"=4]>
  func.func @main(
      %x: tensor<256x512xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}]>} loc("batch"),
      %up: tensor<512x2048xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"model"}]>} loc("params['up']"),
      %down: tensor<2048x512xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{"model"}, {}]>} loc("params['down']")
  ) -> (tensor<256x512xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}]>}) {
    %0 = stablehlo.dot %x, %up : (tensor<256x512xbf16>, tensor<512x2048xbf16>) -> tensor<256x2048xbf16> loc("mlp.py":7:9)
    %c = sdy.sharding_constraint %0 <@mesh, [{"data", "model"}, {}]> : tensor<256x2048xbf16> loc("mlp.py":8:9)
    %1 = stablehlo.tanh %c : tensor<256x2048xbf16> loc("mlp.py":9:9)
    %2 = stablehlo.dot %1, %down : (tensor<256x2048xbf16>, tensor<2048x512xbf16>) -> tensor<256x512xbf16> loc("mlp.py":10:11)
    return %2 : tensor<256x512xbf16>
  }
}
