"""The benchmarks of the CaMIB and TFCD papers, in each layout that people hold."""

from hf_camib.data.benchmarks.catalogue import BENCHMARKS
from hf_camib.data.benchmarks.loading import load_benchmark, load_benchmark_corpus

__all__ = ["BENCHMARKS", "load_benchmark", "load_benchmark_corpus"]
