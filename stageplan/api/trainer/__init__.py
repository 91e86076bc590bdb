"""Trains under transformers' `Trainer` and TRL's `SFTTrainer`. Only this folder knows those classes."""
