"""What the rest of stageplan asks about models from transformers and peft. For any other model, it changes nothing."""
