"""Real scikit-learn pipelines, exported by skl2onnx, against ONNX Runtime."""

# ruff: noqa: E402

import numpy as np
import pytest
from support import assert_close, import_oracle, normal, oracle, session

import_oracle()  # The packages below are installed only beside it.

from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, DoubleTensorType, FloatTensorType, StringTensorType
from sklearn import ensemble, impute, linear_model, naive_bayes, neighbors, neural_network, preprocessing, svm, tree
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline

pytestmark = pytest.mark.filterwarnings("ignore")

FEW = {"n_estimators": 8, "random_state": 0}
CLASSIFIERS = {
    "logistic": lambda: make_pipeline(preprocessing.StandardScaler(), PCA(4), linear_model.LogisticRegression()),
    "linear_svc": svm.LinearSVC,
    "tree": lambda: tree.DecisionTreeClassifier(random_state=0),
    "forest": lambda: make_pipeline(SelectKBest(k=4), ensemble.RandomForestClassifier(**FEW)),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**FEW),
    "svc": svm.SVC,
    "svc_probabilities": lambda: svm.SVC(probability=True, random_state=0),
    "svc_polynomial": lambda: svm.SVC(kernel="poly", coef0=0.5),
    "bayes": naive_bayes.GaussianNB,
    "neighbours": neighbors.KNeighborsClassifier,
    "perceptron": lambda: neural_network.MLPClassifier([8], max_iter=20, random_state=0),
}
REGRESSORS = {
    "ridge": lambda: make_pipeline(preprocessing.Normalizer("l1"), linear_model.Ridge()),
    "forest": lambda: ensemble.ExtraTreesRegressor(**FEW),
    "boosting": lambda: ensemble.GradientBoostingRegressor(**FEW),
    "svr": lambda: make_pipeline(preprocessing.RobustScaler(), svm.SVR(kernel="sigmoid")),
    "linear_svr": lambda: make_pipeline(preprocessing.Binarizer(), svm.LinearSVR(random_state=0)),
    "one_class": svm.OneClassSVM,
}


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert [list(row) for row in actual] == [list(row) for row in expected]
        actual, expected = (np.array([list(row.values()) for row in rows]) for rows in (actual, expected))
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        assert_close(actual, expected, 3e-5)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def check(model, *batches):
    ours = session(model)
    for batch in batches:
        feed = {model.graph.input[0].name: batch}
        for pair in zip(ours.run(None, feed), oracle(model, feed), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("labels", [[3, 7], ["a", "b", "c", "d"]], ids=["two_numbers", "four_strings"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier(name, labels, rng):
    x = normal(rng, 120, 6)
    y = np.array(labels)[(x[:, : len(labels)] + normal(rng, 120, len(labels)) / 2).argmax(1)]
    check(to_onnx(CLASSIFIERS[name]().fit(x, y), x[:1]), normal(rng, 40, 6), normal(rng, 1, 6))


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressor(name, rng):
    x = normal(rng, 80, 5)
    check(to_onnx(REGRESSORS[name]().fit(x, x[:, 0] * x[:, 1] + x[:, 2]), x[:1]), normal(rng, 33, 5), x[:1])


def test_forest_with_several_targets_on_many_rows(rng):
    x = normal(rng, 200, 4)
    fitted = ensemble.RandomForestRegressor(30, random_state=0).fit(x, x[:, :3] ** 2)
    ours, rows = session(to_onnx(fitted, x[:1])), normal(rng, 5000, 4)
    assert_close(ours.run(None, {"X": rows})[0], fitted.predict(rows))
    assert ours.run(None, {"X": rows[:0]})[0].shape == (0, 3)


def test_missing_values_and_categories(rng):
    x = np.column_stack([normal(rng, 90, 2), rng.integers(0, 4, (90, 2))]).astype(np.float32)
    x[::7, 0] = np.nan
    columns = [
        ("numbers", impute.SimpleImputer(), [0, 1]),
        ("marks", preprocessing.OneHotEncoder(handle_unknown="ignore"), [2]),
        ("ranks", preprocessing.OrdinalEncoder(), [3]),
    ]
    fitted = make_pipeline(ColumnTransformer(columns), linear_model.LogisticRegression()).fit(x, x[:, 1] > 0)
    x[0, 2] = 9
    check(to_onnx(fitted, x[:1]), x)


def test_string_categories(rng):
    x = rng.choice(["red", "green", "blue"], (30, 2)).astype(object)
    for encoder in preprocessing.OneHotEncoder(), preprocessing.OrdinalEncoder():
        check(to_onnx(encoder.fit(x), initial_types=[("X", StringTensorType([None, 2]))]), x)


def test_text(rng):
    words = ["The", "quick", "brown", "fox", "jumps", "over", "a", "dog"]
    documents = np.array([" ".join(rng.choice(words, n)) for n in rng.integers(2, 12, 30)], object)
    fitted = make_pipeline(text.TfidfVectorizer(ngram_range=(1, 3)), linear_model.LogisticRegression())
    fitted.fit(documents, np.arange(30) % 3)
    options = {text.TfidfVectorizer: {"locale": "C"}}
    check(to_onnx(fitted, initial_types=[("X", StringTensorType([None]))], options=options), documents)


@pytest.mark.parametrize("kind", [FloatTensorType, DoubleTensorType])
def test_dictionaries(kind):
    fitted = DictVectorizer().fit([{"a": 1.0, "b": 2.0}, {"c": 3.0}])
    model = to_onnx(fitted, initial_types=[("X", DictionaryType(StringTensorType([1]), kind([1])))])
    ours, dtype = session(model), np.float32 if kind is FloatTensorType else np.float64
    for given, expected in ({"c": 0.1, "a": 2, "unknown": 5}, [2, 0, 0.1]), ({}, [0, 0, 0]):
        np.testing.assert_array_equal(ours.run(None, {"X": given})[0], np.array([expected], dtype), strict=True)
