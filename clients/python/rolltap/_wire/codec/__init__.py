"""Hand-written protobuf encoding and decoding."""
