"""The settings that a data set brings with it. A flag overrides any of them."""

from typing import Any

_COMMON: dict[str, Any] = {
    "text_backbone": "microsoft/deberta-v3-base",
    "warmup_steps": 0.1,
    "weight_decay": 0.01,
}

DEFAULT_RECIPE = _COMMON | {
    "batch_size": 16,
    "num_train_epochs": 10,
    "patience": 3,
    "learning_rate": 3e-5,
    "head_learning_rate": 3e-4,
    "dropout": 0.1,
    "modality_dropout": 0.15,
    "mute_streams": True,
    "linear_path": True,
    "fusion_size": 256,
    "lambda1": 0.2,
    "lambda2": 0.3,
    "beta": 1e-4,
}
LORA_LEARNING_RATE = 3e-4

# Table 6 of the CaMIB paper. It gives no lengths, so those are ITHP's and HKT's, on which the paper builds.
_TABLE_6_COLUMNS = (
    *("batch_size", "num_train_epochs", "learning_rate", "dropout", "fusion_size"),
    *("lambda1", "lambda2", "beta", "max_length"),
)
_TABLE_6 = {
    "mosi": (8, 30, 1e-5, 0.5, 512, 0.2, 0.3, 1e-4, 50),
    "mosei": (32, 15, 1e-5, 0.1, 512, 1.0, 0.7, 1e-2, 50),
    "ur_funny": (256, 20, 2e-5, 0.6, 128, 0.1, 0.2, 1e-5, 64),
    "mustard": (64, 10, 7e-5, 0.5, 256, 0.8, 0.3, 1e-4, 77),
    "mosi_ood": (8, 30, 1e-5, 0.5, 512, 1.0, 0.9, 1e-4, 50),
}
_RECIPES = {name: _COMMON | dict(zip(_TABLE_6_COLUMNS, row, strict=True)) for name, row in _TABLE_6.items()}
_RECIPES["ur_funny"]["text_backbone"] = _RECIPES["mustard"]["text_backbone"] = "google-bert/bert-base-uncased"
_RECIPES["demo"] = DEFAULT_RECIPE | {
    "text_backbone": None,
    "batch_size": 32,
    "num_train_epochs": 8,
    "learning_rate": 2e-3,
    "head_learning_rate": 2e-3,
    "fusion_size": 64,
    "modality_dropout": 0.05,
}


def recipe_for(dataset: str, subset: str | None = None) -> dict[str, Any]:
    recipe = dict(_RECIPES.get(dataset, DEFAULT_RECIPE))
    if dataset == "mosi_ood" and subset == "7class":
        recipe["lambda1"] = 0.2  # Table 6 gives "0.2 / 1.0", and its caption names the seven-class set first.
    return recipe
