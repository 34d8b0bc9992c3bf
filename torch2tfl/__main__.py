from torch2tfl.cli import main

if __name__ == "__main__":
    main(prog_name="torch2tfl")
