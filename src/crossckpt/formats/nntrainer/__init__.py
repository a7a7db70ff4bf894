"""nntrainer: a `.bin` of bare floats, and the `.ini` that says what they are."""
