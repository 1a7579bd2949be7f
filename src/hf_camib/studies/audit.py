"""Ranks what gives a data set's labels away, by cross-validated evidence and with no training."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Column, Table
from scipy.special import entr
from sklearn.feature_extraction.text import CountVectorizer

from hf_camib.data.corpus import Corpus
from hf_camib.example import Labels
from hf_camib.processing.shortcut_words import terms_of
from hf_camib.runtime.errors import InputError
from hf_camib.runtime.ranges import COUNT, check_ranges
from hf_camib.studies.audit_cues import Rows, categories, column_cues, stream_cues

FOLDS = 5
TEST = FOLDS  # The test rows are the part after the folds.
FALSE_ALARM_RATE = 0.05  # For a whole audit: half for the words, and half for all other cues.
PRIOR_ROWS = 4  # A category's class shares start from the overall ones, with the weight of this many rows.
MIN_WORD_ROWS = 5
MAX_FOLD_BLOCK = 0.02  # Of the rows. An input that repeats more often than this is a template, not a duplicate.


@dataclass(frozen=True)
class Finding:
    kind: str  # "word", "column", "length", "file", "stream" or "repeat".
    name: str
    information: float  # The share of the label's entropy that the cue removes on held-out rows.
    accuracy: float | None  # Of the cue alone, cross-validated.
    test_accuracy: float | None
    remedy: str
    note: str = ""


@dataclass(frozen=True)
class Audit:
    summary: str
    findings: list[Finding]
    notes: list[str]

    def __str__(self) -> str:
        numbers = [Column(name, justify="right") for name in ("Information", "Accuracy", "On test")]
        table = Table("Cue", *numbers, "Remedy", box=None, pad_edge=False)
        for one in self.findings:
            shares = (one.information, one.accuracy, one.test_accuracy)
            cells = ("" if share is None else f"{share:.1%}" for share in shares)
            table.add_row(f"{one.name} ({one.note})" if one.note else one.name, *cells, one.remedy)
        text = StringIO()
        console = Console(file=text, width=160, color_system=None, force_jupyter=False, markup=False, emoji=False)
        console.print(table if self.findings else "Nothing gives the label away beyond chance.")
        return "\n".join([self.summary, "", *map(str.rstrip, text.getvalue().splitlines()), "", *self.notes]).strip()


class _Scores(NamedTuple):
    """One value for each of several cues."""

    evidence: NDArray  # The held-out log-likelihood above that of the class shares, in nats.
    accuracy: NDArray
    test_accuracy: NDArray


def audit_corpus(corpus: Corpus, max_words: int = 10) -> Audit:
    """Find the cues that predict the label on training and validation rows, strongest first."""
    check_ranges({"max_words": max_words}, {"max_words": COUNT}, prefix="--")
    auditor = _Auditor(Rows.read(corpus), corpus.labels)
    words, others = auditor.words(), [*auditor.cues(), *auditor.repeats()]
    if words:
        more = f" {len(words) - max_words:,} weaker ones need a larger --max_words." if len(words) > max_words else ""
        auditor.notes.append(f"A word may be a true cause of the label: remove only those that you know are not.{more}")
    counts, overall = auditor.totals, auditor.totals[:TEST].sum(axis=0)
    on_test = f", and {counts[TEST, overall.argmax()] / auditor.test_rows:.1%} on test" if auditor.test_rows else ""
    summary = (
        f"{corpus.name}: {auditor.fold_rows:,} distinct training and validation rows in {FOLDS} folds. "
        f"The majority class scores {overall.max() / auditor.fold_rows:.1%}{on_test}."
    )
    return Audit(summary, sorted(words[:max_words] + others, key=lambda one: -one.information), auditor.notes)


class _Auditor:
    def __init__(self, rows: Rows, labels: Labels) -> None:
        self.rows, self.inputs, self.notes = rows, rows.inputs(), list[str]()
        in_test = rows.splits == "test"
        self.classes, self.names = rows.targets.astype(np.int64), labels.names
        if labels.range is not None:
            cut = 0 if sum(labels.range) == 0 else np.median(rows.targets[~in_test])
            is_high = rows.targets > cut if (rows.targets[~in_test] > cut).any() else rows.targets >= cut
            self.classes, self.names = is_high.astype(np.int64), ("low", "high")
            self.notes.append(f"Scores are audited as two classes, low and high, parted at {cut:g}.")
        # Copies of an example share a fold and count once, or each would be more evidence for whatever it holds.
        blocks = categories(list(zip(*self.inputs.values(), strict=True)))
        is_template = np.bincount(blocks)[blocks] > max(2, MAX_FOLD_BLOCK * len(blocks))
        blocks = categories(np.where(is_template, -1 - np.arange(len(blocks)), blocks).tolist())
        self.parts = np.where(in_test, TEST, np.random.default_rng(0).permutation(blocks.max() + 1)[blocks] % FOLDS)
        first = np.unique(np.c_[blocks, self.classes, in_test], axis=0, return_index=True)[1]
        self.weights = np.isin(np.arange(len(blocks)), first).astype(np.int32)
        self.totals = self.counts(np.zeros_like(self.classes))[:, 0]
        self.fold_rows, self.test_rows = int(self.totals[:TEST].sum()), int(self.totals[TEST].sum())
        self.entropy = float(entr(self.totals[:TEST].sum(axis=0) / self.fold_rows).sum())
        if not self.entropy:
            raise InputError("Every training and validation row has the same label, so there is nothing to audit.")
        self.candidates = [*column_cues(rows), *stream_cues(rows, self.classes, self.parts, TEST)]
        self.threshold = _threshold(len(self.candidates) + len(self.inputs))

    def counts(self, codes: NDArray) -> NDArray:
        """(parts, categories, classes) row counts."""
        counts = np.zeros((TEST + 1, codes.max() + 1, len(self.names)), dtype=np.int32)
        np.add.at(counts, (self.parts, codes, self.classes), self.weights)
        return counts

    def words(self) -> list[Finding]:
        if not any(map(terms_of, self.rows.texts)):
            return []
        vectorizer = CountVectorizer(analyzer=terms_of, binary=True)
        present = vectorizer.fit_transform(self.rows.texts)
        common = np.flatnonzero(present[self.parts != TEST].sum(axis=0) >= MIN_WORD_ROWS)
        terms, present = vectorizer.get_feature_names_out()[common], present[:, common]
        cells = np.eye(len(self.names), dtype=np.int32)[self.classes] * self.weights[:, None]
        having = np.stack([present[self.parts == part].T @ cells[self.parts == part] for part in range(TEST + 1)], 1)
        scores = _cross_validate(np.stack([self.totals - having, having], axis=2))
        found = []
        for index in np.flatnonzero(scores.evidence > _threshold(len(terms))).tolist():
            counts, overall = having[index, :TEST].sum(axis=0), self.totals[:TEST].sum(axis=0)
            favoured = np.argmax(counts / counts.sum() - overall / self.fold_rows)
            note = f"{counts.sum():,} rows, {counts[favoured] / counts.sum():.0%} {self.names[favoured]!r}"
            remedy = f"--shortcut_words {shlex.quote(terms[index])}"
            found.append(self._finding("word", f"word {terms[index]}", scores, index, remedy, note))
        return sorted(found, key=lambda one: -one.information)

    def cues(self) -> Iterator[Finding]:
        for cue in self.candidates:
            scores = _cross_validate(self.counts(cue.codes)[None])
            # Each fold's probe has seen the other folds' labels, which doubles the variance of chance agreement.
            if scores.evidence[0] > self.threshold * (2 if cue.kind == "stream" else 1):
                note = self._verdict(cue.codes) if cue.kind == "stream" and self.test_rows else ""
                yield self._finding(cue.kind, cue.name, scores, 0, cue.remedy, note)

    def repeats(self) -> Iterator[Finding]:
        """Whether looking an input up among the training rows predicts the label of the other splits' rows."""
        in_train = self.rows.splits == "train"
        for name, keys in self.inputs.items():
            codes = categories(keys)
            repeated = ~in_train & np.isin(codes, codes[in_train]) & [key is not None for key in keys]
            if not repeated.any():
                continue
            splits, sizes = np.unique(self.rows.splits[repeated], return_counts=True)
            where = " and ".join(f"{size:,} {split}" for split, size in zip(splits, sizes, strict=True))
            self.notes.append(f"Rows whose {name} input is also in training: {where}.")
            fitted, held_out = np.zeros((2, codes.max() + 1, len(self.names)))
            for counts, chosen in ((fitted, in_train), (held_out, repeated)):
                np.add.at(counts, (codes[chosen], self.classes[chosen]), 1)
            evidence, correct = _held_out(fitted, held_out)
            if evidence > self.threshold:
                information = float(evidence / (self.entropy * (~in_train).sum()))
                note = f"{correct / repeated.sum():.0%} of {repeated.sum():,} right by look-up"
                remedy = "--split_column '', or `hf-camib split`, to draw the split again"
                yield Finding("repeat", f"{name} repeated from training", information, None, None, remedy, note)

    def _finding(self, kind: str, name: str, scores: _Scores, index: int, remedy: str, note: str) -> Finding:
        evidence, accuracy, on_test = (float(values[index]) for values in scores)
        information = evidence / (self.entropy * self.fold_rows)
        return Finding(kind, name, information, accuracy, on_test if self.test_rows else None, remedy, note)

    def _verdict(self, codes: NDArray) -> str:
        """A stream is meant to predict the label, so it is suspect only if what it taught misleads on test."""
        counts = self.counts(codes)
        evidence, _ = _held_out(counts[:TEST].sum(axis=0), counts[TEST])
        if evidence < -self.threshold:
            return "suspiciously strong: it fails on test"
        return "holds on test, so it may be real" if evidence > 0 else ""


def _threshold(cues: int) -> float:
    """Bonferroni's bound: by chance, a likelihood ratio on held-out rows passes x about once in x tries at most."""
    return math.log(2 * max(cues, 1) / FALSE_ALARM_RATE)


def _cross_validate(counts: NDArray) -> _Scores:
    """Score (cues, parts, categories, classes) row counts."""
    folds, test = counts[:, :TEST], counts[:, TEST]
    whole = folds.sum(axis=1)
    evidence, correct = np.sum([_held_out(whole - fold, fold) for fold in folds.swapaxes(0, 1)], axis=0)
    rows, test_rows = whole.sum(axis=(1, 2)), test.sum(axis=(1, 2))
    return _Scores(evidence, correct / rows, _held_out(whole, test)[1] / np.maximum(test_rows, 1))


def _held_out(fitted: NDArray, held_out: NDArray) -> tuple[NDArray, NDArray]:
    """The log-likelihood gain and the right answers on `held_out`. Both are (..., categories, classes) counts."""
    overall = fitted.sum(axis=-2, keepdims=True) + 0.5
    overall /= overall.sum(axis=-1, keepdims=True)
    shares = (fitted + PRIOR_ROWS * overall) / (fitted.sum(axis=-1, keepdims=True) + PRIOR_ROWS)
    correct = np.take_along_axis(held_out, shares.argmax(axis=-1, keepdims=True), axis=-1)
    return (held_out * np.log(shares / overall)).sum(axis=(-2, -1)), correct.sum(axis=(-2, -1))
