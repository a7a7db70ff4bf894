"""From the core's records to ONNX: one small lowering for each layer, loss and update rule."""
