"""The estimators for PyTorch and Lightning on Spark, in scripts as they are written for Horovod."""

import copy
import tempfile

import numpy as np
import pytest
import pytorch_lightning as pl
import spark_session
import torch
from pyspark.ml.linalg import Vectors
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch_digits import example_learns_as_one_process_does

import horovod.spark.lightning
import horovod.spark.torch
from horovod.spark.common.backend import SparkBackend
from horovod.spark.common.store import Store

IMAGES, DIGITS = load_digits(return_X_y=True)
IMAGES = IMAGES / 16
WEIGHTS = np.random.default_rng(0).uniform(0, 2, len(DIGITS))


def digits(*counts):
    """Partitions with that many rows."""
    spark = spark_session.get()
    rows = [
        (Vectors.dense(image), float(digit), float(weight))
        for image, digit, weight in zip(IMAGES, DIGITS, WEIGHTS, strict=True)
    ]
    ends = np.cumsum([0, *counts])
    parts = [rows[ends[n] : ends[n + 1]] for n in range(len(counts))]
    rdd = spark.sparkContext.parallelize(parts, len(parts)).flatMap(lambda part: part)
    return spark.createDataFrame(rdd, ["features", "label", "weight"])


def descended(model, optimizer, steps):
    """On the gradient of all digits at once."""
    model, optimizer = copy.deepcopy((model, optimizer))
    for _ in range(steps):
        optimizer.zero_grad()
        losses = F.cross_entropy(
            model(torch.tensor(IMAGES)), torch.tensor(DIGITS), reduction="none"
        )
        (losses * torch.tensor(WEIGHTS)).mean().backward()
        optimizer.step()
    return model


def every_row_counts_once(package, df):
    """An epoch is one update, so a row that is missed, repeated or misweighted changes it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10)).double()
    groups = [{"params": model[2].parameters(), "lr": 0.5}, {"params": model[0].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=1, momentum=0.5)
    with tempfile.TemporaryDirectory() as folder:
        package.TorchEstimator(
            num_proc=2,
            store=Store.create(folder),
            model=model,
            optimizer=optimizer,
            loss=nn.CrossEntropyLoss(),
            input_shapes=[[-1, 64]],
            feature_cols=["features"],
            label_cols=["label"],
            sample_weight_col="weight",
            batch_size=250,  # 898 and 899 rows.
            backward_passes_per_step=4,
            epochs=3,
        ).save(f"{folder}/estimator")
        with pytest.warns(UserWarning, match=r"learning rate by the number of ranks \(2\)"):
            package.TorchEstimator.load(f"{folder}/estimator").fit(df).save(f"{folder}/model")
        fitted = package.TorchModel.load(f"{folder}/model")
    expected = descended(model, optimizer, 3)
    pairs = zip(fitted.getModel().parameters(), expected.parameters(), strict=True)
    difference = max((own - other).abs().max().item() for own, other in pairs)
    print(f"Largest difference from one process: {difference:.1e}")
    assert difference < 1e-12
    assert fitted.getOptimizer().param_groups[0]["params"][0] is fitted.getModel()[2].weight
    scores = [row.label__output for row in fitted.transform(df).collect()]
    assert np.allclose(scores, expected(torch.tensor(IMAGES)).detach())


def check_pytorch_counts_every_row_once_from_one_partition():
    every_row_counts_once(horovod.spark.torch, digits(1797))


def check_pytorch_counts_every_row_once_from_uneven_partitions():
    every_row_counts_once(horovod.spark.torch, digits(1790, 0, 7))


def check_lightning_counts_every_row_once_from_uneven_partitions():
    every_row_counts_once(horovod.spark.lightning, digits(1, 1796))


def check_lightning_learns_digits_as_well_as_one_process():
    example_learns_as_one_process_does("--lightning")


class IsEven(pl.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.linear = nn.Linear(64, 1)

    def forward(self, features):
        return torch.sigmoid(self.linear(features.float())).squeeze()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)

    def training_step(self, batch, batch_idx):
        loss = F.binary_cross_entropy(self(batch["features"]), 1 - batch["label"] % 2)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        return {"val_loss": self.training_step(batch, batch_idx)}

    def validation_epoch_end(self, outputs):
        self.log("avg_val_loss", torch.stack([each["val_loss"] for each in outputs]).mean())


def check_a_script_for_lightning_1_with_a_scalar_output_and_a_further_fit():
    torch.manual_seed(0)
    df = digits(1797)
    with tempfile.TemporaryDirectory() as folder:
        store = Store.create(folder)
        estimator = horovod.spark.lightning.TorchEstimator(
            backend=SparkBackend(num_proc=2, prefix_output_with_timestamp=True),
            store=store,
            model=IsEven(),
            input_shapes=[[-1, 64]],
            feature_cols=["features"],
            label_cols=["label"],
            validation=0.1,
            callbacks=[pl.callbacks.ModelCheckpoint(monitor="avg_val_loss", save_top_k=-1)],
            profiler="simple",
            run_id="even",
            random_seed=0,
            verbose=2,
        )
        first, second = estimator.fit(df), estimator.setEpochs(4).fit(df)
        assert second.getHistory()["avg_val_loss"] < first.getHistory()["avg_val_loss"]
        assert any("epoch=4" in path for path in store.get_checkpoints("even"))
    predicted = second.setOutputCols(["even"]).transform(df)
    assert dict(predicted.dtypes)["even"] == "double" and isinstance(second.getModel(), IsEven)
    assert predicted.where("(even > 0.5) = (label % 2 = 0)").count() > 0.85 * 1797


def check_a_ranks_exception_reaches_the_driver():
    def loss(output, label):
        import horovod.torch as hvd

        if hvd.rank() == 1:
            raise KeyError("the cause")
        return output.sum()

    model = nn.Linear(64, 1)
    with tempfile.TemporaryDirectory() as folder:
        estimator = horovod.spark.lightning.TorchEstimator(
            num_proc=2,
            store=folder,
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            loss=loss,
            feature_cols=["features"],
            label_cols=["label"],
        )
        with pytest.raises(RuntimeError, match=r"(?s)[Rr]ank 1.*in loss.*KeyError: 'the cause'"):
            estimator.fit(digits(100))
