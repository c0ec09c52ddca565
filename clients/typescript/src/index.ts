export { type Access, accessFromEnv, connect } from "./connect.js";
export { DataType, type Tensor } from "./gen/rolltap/v1/tensor_pb.js";
export { collect, concat, concatMaps } from "./join.js";
export { checkTensor, fromValues, toFloat32, toFloat64, toInt32, toInt64 } from "./tensor.js";
