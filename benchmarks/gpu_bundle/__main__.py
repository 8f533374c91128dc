from benchmarks.gpu_bundle.build import main

if __name__ == "__main__":
    main()
