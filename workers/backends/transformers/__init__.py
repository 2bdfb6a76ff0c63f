"""Any causal or vision-language model of transformers."""
