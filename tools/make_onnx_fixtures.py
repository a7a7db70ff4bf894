"""Records fixtures/onnx/: small Keras models as tf2onnx exports them, each with Keras's own outputs for one batch.

Run it in an environment of its own, with tensorflow and tf2onnx.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

FOLDER = Path(__file__).parent.parent / "fixtures" / "onnx"


def residual(x):
    x = layers.Conv2D(4, 3, strides=2, use_bias=False)(layers.ZeroPadding2D(1)(layers.Rescaling(0.5, -1)(x)))
    y = layers.DepthwiseConv2D(3, padding="same", activation="swish")(layers.BatchNormalization()(layers.ReLU(6)(x)))
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(layers.Concatenate()([layers.Add()([x, y]), x])))


def stack(*parts):
    return keras.Sequential(parts)


MODELS = {
    "mlp": ((5,), stack(layers.Dense(7, "relu"), layers.BatchNormalization(), layers.Dense(3, "softmax"))),
    "cnn": (
        (10, 8, 1),
        stack(
            layers.Conv2D(3, (3, 2), activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(4, 2, padding="same", activation="tanh"),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(3, "softmax"),
        ),
    ),
    "residual": ((9, 7, 3), residual),
    "text": (
        (6,),
        stack(
            layers.Embedding(9, 4),
            layers.Conv1D(5, 3, activation="elu"),
            layers.GlobalMaxPooling1D(),
            layers.Dense(1, "sigmoid"),
        ),
    ),
    "lstm": ((6, 3), stack(layers.LSTM(4), layers.Dense(2))),
}

for name, (shape, build) in MODELS.items():
    keras.utils.set_random_seed(0)
    rng, start = np.random.default_rng(0), keras.Input(shape)
    model = keras.Model(start, build(start))
    model.set_weights([each + rng.uniform(0, 0.2, each.shape) for each in model.get_weights()])
    x = (rng.integers(9, size=(4, *shape)) if name == "text" else rng.normal(size=(4, *shape))).astype("float32")
    function = tf.function(lambda x, model=model: model(x, training=False))
    signature = [tf.TensorSpec((None, *shape), name="x")]
    tf2onnx.convert.from_function(function, signature, output_path=FOLDER / f"keras_{name}.onnx")
    np.savez(FOLDER / f"keras_{name}.npz", x=x, output=model(x, training=False))
