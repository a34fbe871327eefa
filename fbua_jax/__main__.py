from fbua_jax.cli import main

main()
