"""TabNet: a scikit-learn style `fit` with early stopping, which ends by loading its best weights."""

from pytorch_tabnet.tab_model import TabNetClassifier

from corpus.support.data import digits
from corpus.support.truth import epoch_means, state_truth, updates_made_by

train_pixels, test_pixels, train_labels, test_labels = digits()
classifier = TabNetClassifier(n_d=16, n_a=16, seed=0, device_name="cpu")
classifier.fit(
    train_pixels,
    train_labels,
    eval_set=[(test_pixels, test_labels)],
    max_epochs=40,
    patience=15,
    batch_size=128,
    virtual_batch_size=64,
)

steps = updates_made_by(classifier._optimizer)
state_truth(
    steps=steps,
    losses={"loss": epoch_means(classifier.history["loss"], steps)},
    learned=classifier.best_cost > 0.85,
)
