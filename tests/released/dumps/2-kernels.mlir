#loc1 = loc("bytes.mlir":1:1)
#loc2 = loc("bytes.mlir":2:8)
#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d0 * 2, d1)>
#map2 = affine_map<(d0, d1, d2) -> (d0, d2)>
#map3 = affine_map<(d0, d1, d2) -> (d2, d1)>
#map4 = affine_map<(d0, d1, d2) -> (d0, d1)>
module attributes {stepwell.opt_level = 2 : i64, stepwell.stage = "kernels", stepwell.target = "cpu:x86-64-v3"} {
  func.func @main(%arg0: tensor<3x6xi8> loc("bytes.mlir":1:1), %arg1: tensor<6x8xi8> loc("bytes.mlir":1:1), %arg2: tensor<3x8xi32> loc("bytes.mlir":1:1)) -> tensor<3x8xi32> attributes {stepwell.kept = [], stepwell.ports = {inputs = [{dtype = "int8", name = "input_0"}, {dtype = "int8", name = "input_1"}, {dtype = "int32", name = "input_2"}], outputs = [{dtype = "int32", name = "output_0"}], symbols = []}} {
    %0 = tensor.empty() : tensor<3x6xi16> loc(#loc2)
    %1 = "stepwell.launch"(%arg0, %0) {device = "cpu", kernel = @elementwise_0, loops = "3x6"} : (tensor<3x6xi8>, tensor<3x6xi16>) -> tensor<3x6xi16> loc(#loc2)
    %2 = tensor.empty() : tensor<3x3xi32> loc(#loc2)
    %3 = "stepwell.words"(%1, %2) : (tensor<3x6xi16>, tensor<3x3xi32>) -> tensor<3x3xi32> loc(#loc2)
    %4 = tensor.empty() : tensor<3x8xi16> loc(#loc2)
    %5 = "stepwell.launch"(%arg1, %4) {device = "cpu", kernel = @elementwise_1, loops = "3x8"} : (tensor<6x8xi8>, tensor<3x8xi16>) -> tensor<3x8xi16> loc(#loc2)
    %6 = tensor.empty() : tensor<3x8xi32> loc(#loc2)
    %7 = "stepwell.launch"(%3, %5, %arg2, %6) {device = "cpu", kernel = @contraction_2, loops = "3x8x3"} : (tensor<3x3xi32>, tensor<3x8xi16>, tensor<3x8xi32>, tensor<3x8xi32>) -> tensor<3x8xi32> loc(#loc2)
    return %7 : tensor<3x8xi32> loc(#loc1)
  } loc(#loc1)
  func.func @prepare() {
    return loc(#loc1)
  } loc(#loc1)
  func.func @elementwise_0(%arg0: tensor<3x6xi8> loc("bytes.mlir":2:8), %arg1: tensor<3x6xi16> {stepwell.output} loc("bytes.mlir":2:8)) -> tensor<3x6xi16> attributes {stepwell.kernel} {
    %0 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<3x6xi8>) outs(%arg1 : tensor<3x6xi16>) {
    ^bb0(%in: i8 loc("bytes.mlir":2:8), %out: i16 loc("bytes.mlir":2:8)):
      %1 = arith.extsi %in : i8 to i16 loc(#loc2)
      linalg.yield %1 : i16 loc(#loc2)
    } -> tensor<3x6xi16> loc(#loc2)
    return %0 : tensor<3x6xi16> loc(#loc2)
  } loc(#loc2)
  func.func @elementwise_1(%arg0: tensor<6x8xi8> loc("bytes.mlir":2:8), %arg1: tensor<3x8xi16> {stepwell.output} loc("bytes.mlir":2:8)) -> tensor<3x8xi16> attributes {stepwell.kernel} {
    %extracted_slice = tensor.extract_slice %arg0[1, 0] [5, 8] [1, 1] : tensor<6x8xi8> to tensor<5x8xi8> loc(#loc2)
    %c0_i16 = arith.constant 0 : i16 loc(#loc2)
    %c8_i16 = arith.constant 8 : i16 loc(#loc2)
    %0 = linalg.generic {indexing_maps = [#map1, #map1, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0, %extracted_slice : tensor<6x8xi8>, tensor<5x8xi8>) outs(%arg1 : tensor<3x8xi16>) {
    ^bb0(%in: i8 loc("bytes.mlir":2:8), %in_0: i8 loc("bytes.mlir":2:8), %out: i16 loc("bytes.mlir":2:8)):
      %1 = arith.extui %in : i8 to i16 loc(#loc2)
      %2 = arith.shli %1, %c0_i16 : i16 loc(#loc2)
      %3 = arith.extui %in_0 : i8 to i16 loc(#loc2)
      %4 = arith.shli %3, %c8_i16 : i16 loc(#loc2)
      %5 = arith.ori %2, %4 : i16 loc(#loc2)
      linalg.yield %5 : i16 loc(#loc2)
    } -> tensor<3x8xi16> loc(#loc2)
    return %0 : tensor<3x8xi16> loc(#loc2)
  } loc(#loc2)
  func.func @contraction_2(%arg0: tensor<3x3xi32> loc("bytes.mlir":2:8), %arg1: tensor<3x8xi16> loc("bytes.mlir":2:8), %arg2: tensor<3x8xi32> loc("bytes.mlir":2:8), %arg3: tensor<3x8xi32> {stepwell.output} loc("bytes.mlir":2:8)) -> tensor<3x8xi32> attributes {stepwell.kernel} {
    %0 = tensor.empty() : tensor<3x8xi32> loc(#loc2)
    %c0_i32 = arith.constant 0 : i32 loc(#loc2)
    %1 = linalg.fill ins(%c0_i32 : i32) outs(%0 : tensor<3x8xi32>) -> tensor<3x8xi32> loc(#loc2)
    %2 = linalg.generic {indexing_maps = [#map2, #map3, #map4], iterator_types = ["parallel", "parallel", "reduction"]} ins(%arg0, %arg1 : tensor<3x3xi32>, tensor<3x8xi16>) outs(%1 : tensor<3x8xi32>) {
    ^bb0(%in: i32 loc("bytes.mlir":2:8), %in_0: i16 loc("bytes.mlir":2:8), %out: i32 loc("bytes.mlir":2:8)):
      %4 = "stepwell.dot"(%in, %in_0) {left = "i16"} : (i32, i16) -> i32 loc(#loc2)
      %5 = arith.addi %out, %4 : i32 loc(#loc2)
      linalg.yield %5 : i32 loc(#loc2)
    } -> tensor<3x8xi32> loc(#loc2)
    %3 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%2, %arg2 : tensor<3x8xi32>, tensor<3x8xi32>) outs(%arg3 : tensor<3x8xi32>) {
    ^bb0(%in: i32 loc("bytes.mlir":2:8), %in_0: i32 loc("bytes.mlir":2:8), %out: i32 loc("bytes.mlir":2:8)):
      %4 = arith.addi %in, %in_0 : i32 loc(#loc2)
      linalg.yield %4 : i32 loc(#loc2)
    } -> tensor<3x8xi32> loc(#loc2)
    return %3 : tensor<3x8xi32> loc(#loc2)
  } loc(#loc2)
} loc(#loc)
#loc = loc("bytes.mlir":0:0)
