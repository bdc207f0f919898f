"""Keras on torch: `fit` trains a convolutional net, validates after each epoch and keeps the best weights."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras

from corpus.support.data import digits
from corpus.support.truth import epoch_means, state_truth

keras.utils.set_random_seed(0)
train_pixels, test_pixels, train_labels, test_labels = digits()

model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Reshape((8, 8, 1)),
        keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(10),
    ]
)
model.compile(
    optimizer=keras.optimizers.Adam(1e-3),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
keep_best = keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
history = model.fit(
    train_pixels,
    train_labels,
    batch_size=64,
    epochs=20,
    validation_data=(test_pixels, test_labels),
    callbacks=[keep_best],
    verbose=2,
).history

steps = int(model.optimizer.iterations.numpy())
state_truth(
    steps=steps, losses={"loss": epoch_means(history["loss"], steps)}, learned=history["val_accuracy"][-1] > 0.95
)
