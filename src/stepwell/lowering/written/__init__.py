"""The passes that take a kernel which runs as written from upstream's IR to what the CPU's last stage accepts."""
