from layersim.cli import main

main()
