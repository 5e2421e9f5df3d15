from k3train.cli.main import main

main()
