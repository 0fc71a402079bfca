from trio_nsqd.cli.main import main

main()
