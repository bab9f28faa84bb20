// A musl program for musl_test.cpp. With the argument "umad" or "rdmacm", it calls that preloaded
// guest library, and prints the result and the process's thread count.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

static int count_threads(void) {
  FILE* status = fopen("/proc/self/status", "r");
  int thread_count = 0;
  for (char line[256]; fgets(line, sizeof line, status);) {
    sscanf(line, "Threads: %d", &thread_count);
  }
  fclose(status);
  return thread_count;
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  if (strcmp(argv[1], "umad") == 0) {
    int (*get_cas_names)(char*, int) = dlsym(RTLD_DEFAULT, "umad_get_cas_names");
    char name[20] = "none";
    get_cas_names(name, 1);
    printf("device: %s\n", name);
  } else {
    printf("open: %s\n", open("/dev/infiniband/rdma_cm", O_RDWR) < 0 ? strerror(errno) : "ok");
  }
  printf("threads: %d\n", count_threads());
  return 0;
}
