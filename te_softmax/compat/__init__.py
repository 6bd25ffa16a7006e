"""Drop-ins for Transformer Engine, Megatron, MLPerf BERT and apex."""
