"""The benchmarks of the CaMIB and TFCD papers, in each layout that people hold."""

from hf_camib.data.benchmarks.benchmark_corpus import load_benchmark, load_benchmark_corpus
from hf_camib.data.benchmarks.catalogue import BENCHMARKS

__all__ = ["BENCHMARKS", "load_benchmark", "load_benchmark_corpus"]
