"""Run language models. Only `compiling` imports a framework or the compiler."""
