// Each of four devices sends two of its eight rows to each expert, in buffers with room for all 32.
// The result counts the elements that differ from those of plain all-to-alls around a plain product.
sdy.mesh @mesh = <["expert"=4]>
func.func @main(%tokens: tensor<32x256xi32>, %weights: tensor<4x256x256xi32>) -> tensor<i32> {
  %both:2 = sdy.manual_computation(%tokens, %weights)
      in_shardings=[<@mesh, [{"expert"}, {}]>, <@mesh, [{"expert"}, {}, {}]>]
      out_shardings=[<@mesh, [{"expert"}, {}]>, <@mesh, [{"expert"}, {}]>]
      manual_axes={"expert"} (%x: tensor<8x256xi32>, %w: tensor<1x256x256xi32>) {
    %zero = stablehlo.constant dense<0> : tensor<i32>
    %starts = stablehlo.constant dense<[0, 2, 4, 6]> : tensor<4xi32>
    %sizes = stablehlo.constant dense<2> : tensor<4xi32>
    %places = "stablehlo.all_to_all"(%starts) <{split_dimension = 0, concat_dimension = 0, split_count = 4,
        replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>, channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>}>
        : (tensor<4xi32>) -> tensor<4xi32>
    %room = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<i32>) -> tensor<32x256xi32>
    %rows = stablehlo.custom_call @ragged_all_to_all(%x, %room, %starts, %sizes, %places, %sizes)
        {backend_config = {replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}}
        : (tensor<8x256xi32>, tensor<32x256xi32>, tensor<4xi32>, tensor<4xi32>, tensor<4xi32>, tensor<4xi32>) -> tensor<32x256xi32>
    %groups = stablehlo.constant dense<8> : tensor<1xi32>
    %product = "chlo.ragged_dot"(%rows, %w, %groups) <{ragged_dot_dimension_numbers = #chlo.ragged_dot<
        lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0], rhs_group_dimensions = [0]>}>
        : (tensor<32x256xi32>, tensor<1x256x256xi32>, tensor<1xi32>) -> tensor<32x256xi32>
    %home = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<i32>) -> tensor<8x256xi32>
    %ragged = stablehlo.custom_call @ragged_all_to_all(%product, %home, %starts, %sizes, %places, %sizes)
        {backend_config = {replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}}
        : (tensor<32x256xi32>, tensor<8x256xi32>, tensor<4xi32>, tensor<4xi32>, tensor<4xi32>, tensor<4xi32>) -> tensor<8x256xi32>

    %sent = "stablehlo.all_to_all"(%x) <{split_dimension = 0, concat_dimension = 0, split_count = 4,
        replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>, channel_handle = #stablehlo.channel_handle<handle = 2, type = 1>}>
        : (tensor<8x256xi32>) -> tensor<8x256xi32>
    %matrix = stablehlo.reshape %w : (tensor<1x256x256xi32>) -> tensor<256x256xi32>
    %dense = stablehlo.dot_general %sent, %matrix, contracting_dims = [1] x [0] : (tensor<8x256xi32>, tensor<256x256xi32>) -> tensor<8x256xi32>
    %plain = "stablehlo.all_to_all"(%dense) <{split_dimension = 0, concat_dimension = 0, split_count = 4,
        replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>, channel_handle = #stablehlo.channel_handle<handle = 3, type = 1>}>
        : (tensor<8x256xi32>) -> tensor<8x256xi32>
    sdy.return %ragged, %plain : tensor<8x256xi32>, tensor<8x256xi32>
  } : (tensor<32x256xi32>, tensor<4x256x256xi32>) -> (tensor<32x256xi32>, tensor<32x256xi32>)
  %differs = stablehlo.compare NE, %both#0, %both#1 : (tensor<32x256xi32>, tensor<32x256xi32>) -> tensor<32x256xi1>
  %ones = stablehlo.convert %differs : (tensor<32x256xi1>) -> tensor<32x256xi32>
  %none = stablehlo.constant dense<0> : tensor<i32>
  %count = stablehlo.reduce(%ones init: %none) applies stablehlo.add across dimensions = [0, 1] : (tensor<32x256xi32>, tensor<i32>) -> tensor<i32>
  return %count : tensor<i32>
}
