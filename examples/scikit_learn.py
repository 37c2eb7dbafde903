"""Trains an unchanged scikit-learn pipeline on data that is split over a pool of workers.

Run it with `python examples/scikit_learn.py`. It needs scikit-learn 1.9 or later.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported.

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import farhand as fh


def main() -> None:
    sklearn.set_config(array_api_dispatch=True)
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(blocks=4, split_bytes=64 << 10)  # By default, a data set this small would be kept whole.
        images, labels = (fh.asarray(array, device=pool) for array in load_digits(return_X_y=True))
        train_images, test_images, train_labels, test_labels = train_test_split(images, labels, random_state=0)

        model = make_pipeline(MinMaxScaler(), PCA(40, svd_solver="full"), LinearDiscriminantAnalysis())
        predictions = model.fit(train_images, train_labels).predict(test_images)

        print(f"The predictions are on {predictions.device}")
        print(f"Accuracy on {len(test_labels)} unseen digits: {accuracy_score(test_labels, predictions):.1%}")
        print(f"Of {images.nbytes:,} bytes of images, the client received {ctx.stats().bytes_received:,}")
        print(f"Ops that gathered their inputs: {pool.stats().gathers or 'none'}")


if __name__ == "__main__":
    main()
