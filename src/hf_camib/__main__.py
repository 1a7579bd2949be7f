from hf_camib_command import main

main()
