from mpi4py.futures import MPIPoolExecutor

if __name__ == "__main__":
    with MPIPoolExecutor(1) as pool:
        print("answer", pool.submit(abs, -42).result())
