from torchsan.cli import main

main()
