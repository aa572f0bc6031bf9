"""One model on many ranks: sharding it, loading and saving it in parts, and sending it on."""
