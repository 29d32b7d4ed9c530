// Every name here is markup, and must stay text wherever it is shown.
module {
  sdy.mesh @mesh = <["<img src=a onerror=alert(1)>"=2]>
  func.func @main(
      %x: tensor<256x512xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"<img src=a onerror=alert(1)>"}]>} loc("</script><img src=b onerror=alert(2)>"),
      %w: tensor<512x256xbf16> loc("\"'><!--<script>&amp;")
  ) -> (tensor<256x256xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}]>}) {
    %0 = stablehlo.dot %x, %w : (tensor<256x512xbf16>, tensor<512x256xbf16>) -> tensor<256x256xbf16> loc("</pre></script><img src=c onerror=alert(3)>.py":7:9)
    return %0 : tensor<256x256xbf16>
  }
}
