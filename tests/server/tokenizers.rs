//! A checkpoint's tokenizer is read and run as transformers does it.
