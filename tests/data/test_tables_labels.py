import pytest

from hf_camib.data.tables import TableOptions, load_table_corpus, read_rows
from hf_camib.example import HUMOR_CLASSES, SARCASM_CLASSES, SENTIMENT_SCORES, Labels
from hf_camib.runtime.errors import InputError


def table(folder, cells, column="label", repeats=4):
    lines = [f"text {row};{cell}" for row, cell in enumerate(cells.split("|") * repeats)]
    (folder / "rows.csv").write_text("\n".join([f"text;{column}", *lines]), encoding="utf-8")
    return str(folder / "rows.csv")


def load(folder, cells, column="label", task=None, known=None, **options):
    corpus = load_table_corpus(table(folder, cells, column), TableOptions(**options), task=task, known_labels=known)
    labels = {row["text"]: row["label"] for rows in corpus.splits.values() for row in rows}
    return corpus, [labels[f"text {row}"] for row in range(cells.count("|") + 1)]


def mapped(folder, cells, labels, column="label", **options):
    rows = read_rows(table(folder, cells, column, repeats=1), TableOptions(**options), labels=labels)
    return [row.example["label"] for row in rows]


@pytest.mark.parametrize(
    ("cells", "settings", "names", "values", "task"),
    [
        ("1|0|1,0", {}, ("0", "1"), [1, 0, 1], None),
        ("1|-1", {"task": "humor"}, HUMOR_CLASSES.names, [1, 0], "humor"),
        ("TRUE|false|True", {"column": "Is Sarcastic?"}, SARCASM_CLASSES.names, [1, 0, 1], "sarcasm"),
        ("yes|no", {}, ("no", "yes"), [1, 0], None),
        ("funny|not funny|Not_Funny", {}, ("not funny", "funny"), [1, 0, 0], "humor"),
        ("sarcastic.|sincere|'Sarcastic'|sarcastic", {}, ("sincere", "sarcastic"), [1, 0, 1, 1], "sarcasm"),
        ("ｙｅｓ|no|yes", {"column": "ｌａｂｅｌ"}, ("no", "yes"), [1, 0, 1], None),
        ("A+|A|A-", {}, ("A", "A+", "A-"), [1, 0, 2], None),
        ("ironic|literal", {}, ("literal", "ironic"), [1, 0], "sarcasm"),
        ("hate|non-hate", {}, ("non-hate", "hate"), [1, 0], None),
        ("ham|spam", {"positive_label": "Ham"}, ("spam", "ham"), [1, 0], None),
        ("0|1", {"positive_label": "0", "task": "sarcasm"}, ("1", "0"), [1, 0], "sarcasm"),
        ("positive|negative|neutral", {}, ("negative", "neutral", "positive"), [2, 0, 1], "sentiment"),
        ("10|2|1", {}, ("1", "2", "10"), [2, 1, 0], None),
        ("5|1|3", {"column": "stars", "problem_type": "classification"}, ("1", "3", "5"), [2, 0, 1], None),
    ],
)
def test_classes_and_evaluation_reads_them_back_the_same(tmp_path, cells, settings, names, values, task):
    corpus, found = load(tmp_path, cells, **settings)
    assert (corpus.labels.names, found, corpus.task) == (names, values, task)
    assert mapped(tmp_path, cells, corpus.labels) == values


@pytest.mark.parametrize(
    ("cells", "settings", "bounds", "values"),
    [
        ("−1,5|2.25|0", {}, (-3, 3), [-1.5, 2.25, 0]),
        ("1,250|2|0,125", {}, (0, 2), [1.25, 2, 0.125]),
        ("1|5|3", {"column": "Rating"}, (1, 5), [1, 5, 3]),
        ("1|4|2", {"problem_type": "regression"}, (1, 4), [1, 4, 2]),
        ("2|4", {"label_range": [1, 5]}, (1, 5), [2, 4]),
    ],
)
def test_scores(tmp_path, cells, settings, bounds, values):
    corpus, found = load(tmp_path, cells, **settings)
    assert (corpus.labels, found) == (Labels(range=bounds), values)


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        ("ham|spam", {}, "--positive_label with 'ham' or 'spam'"),
        ("1|2", {"task": "sarcasm"}, "--positive_label with '1' or '2'"),
        ("0|1", {"column": "not_sarcastic", "label_column": "not_sarcastic"}, "--positive_label"),
        ("ham|spam", {"positive_label": "eggs"}, "eggs is not a label"),
        ("a|b|c", {"positive_label": "a"}, "for two classes"),
        ("1|0|unsure", {}, "row 4: the label 'unsure'"),
        ("+|-", {}, "row 3: the label '-' could mean negative or no label"),
        ("300|1,250|40", {"problem_type": "regression"}, "row 3: the comma in '1,250' could mark thousands"),
        ("0.5|−2,125", {}, "row 3: the comma"),
        ("0,5|2.125", {}, "row 3: the point"),
        ("1|1", {}, "same label"),
        ("1|6", {"label_range": [1, 5]}, "row 3: the score 6 is outside"),
        ("good|bad", {"problem_type": "regression"}, "row 2: the label 'good' is not a number"),
        ("1|2", {"label_range": [5, 1]}, "lowest score and then the highest"),
        ("|".join(f"c{number}" for number in range(101)), {}, "limit is 100"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, cells, settings, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, cells, **settings)


@pytest.mark.parametrize(
    ("cells", "column", "known", "labels", "values"),
    [
        ("ham|spam", "label", Labels(("spam", "ham")), Labels(("spam", "ham")), [1, 0]),
        ("true|false", "label", SARCASM_CLASSES, SARCASM_CLASSES, [1, 0]),
        ("1|0", "funny", SARCASM_CLASSES, HUMOR_CLASSES, [1, 0]),
        ("0.5|-1", "label", SENTIMENT_SCORES, SENTIMENT_SCORES, [0.5, -1]),
        ("1|0", "label", SENTIMENT_SCORES, Labels(("0", "1")), [1, 0]),
        ("1|0", "label", Labels(("a", "b", "c")), Labels(("0", "1")), [1, 0]),
    ],
)
def test_a_checkpoints_labels_are_kept_only_when_they_fit(tmp_path, cells, column, known, labels, values):
    corpus, found = load(tmp_path, cells, column, known=known)
    assert (corpus.labels, found) == (labels, values)


def test_other_spellings_map_on_to_a_models_classes(tmp_path):
    assert mapped(tmp_path, "Sarcastic|not sarcastic|ironic|yes|0", SARCASM_CLASSES) == [1, 0, 1, 1, 0]
    assert mapped(tmp_path, "A|B|A", SARCASM_CLASSES, positive_label="B") == [0, 1, 0]


@pytest.mark.parametrize(
    ("cells", "labels", "settings", "message"),
    [
        ("1|2", SARCASM_CLASSES, {}, "row 3: the label '2' is not one of"),
        ("0|-1", SARCASM_CLASSES, {}, "row 3: .* would both mean"),
        ("not sarcastic|sarcastic|-1", SARCASM_CLASSES, {}, "row 4: .* would both mean"),
        ("positive", SARCASM_CLASSES, {}, "row 2: the label 'positive' is not one of"),
        ("A|B", SARCASM_CLASSES, {"positive_label": "C"}, "would both mean"),
        ("1", SARCASM_CLASSES, {"column": "literal", "label_column": "literal"}, "--positive_label"),
        ("0", Labels(("1", "2", "3")), {}, "not one of 1, 2, 3"),
        ("-1|-1", SARCASM_CLASSES, {}, "no labels for these rows"),
        ("1,250|2", SENTIMENT_SCORES, {}, "row 2: the comma"),
        ("4", SENTIMENT_SCORES, {}, "row 2: the score 4 is outside"),
    ],
)
def test_labels_that_a_model_lacks_are_refused(tmp_path, cells, labels, settings, message):
    with pytest.raises(InputError, match=message):
        mapped(tmp_path, cells, labels, **settings)


def test_a_leading_minus_one_is_still_the_negative_class(tmp_path):
    assert mapped(tmp_path, "-1|-1|1|-1", SARCASM_CLASSES) == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("common", "odd"), [("sarcastic|sincere", "sarcastc|sarcastc"), ("yes|no", "yse"), ("0|1", "11")]
)
def test_a_mistyped_label_does_not_become_a_class(tmp_path, common, odd):
    source = table(tmp_path, "|".join([*[common] * 20, odd]), repeats=1)
    with pytest.raises(InputError, match=f"row 42: the label '{odd.split('|')[0]}' looks mistyped"):
        load_table_corpus(source, TableOptions())
    assert len(load_table_corpus(source, TableOptions(problem_type="classification")).labels.names) == 3


def test_a_rare_class_is_kept(tmp_path):
    source = table(tmp_path, "happy|sad|" * 20 + "unhappy|unhappy", repeats=1)
    assert load_table_corpus(source, TableOptions()).labels.names == ("happy", "sad", "unhappy")


def test_rows_with_no_label_are_counted_and_left_out(tmp_path, said):
    source = table(tmp_path, "yes||no|N/A|yes|#REF!|no|?", repeats=5)
    corpus = load_table_corpus(source, TableOptions())
    texts = {text for rows in corpus.splits.values() for text in rows["text"]}
    assert texts == {f"text {row}" for row in range(0, 40, 2)}
    assert [row.example["label"] for row in read_rows(source, TableOptions(), labels=corpus.labels)] == [1, 0] * 10
    assert said.text.count("Left out 20 rows with no label: rows.csv, row 3; ") == 2
