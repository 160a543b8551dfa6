// As much of libcuda.so.1 as hwcheck calls, on the simulated driver. The card's
// socket is in FAKEGPU_SOCKET, and a kernel lasts one time slice.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, INVALID_PTX = 218 };

static int card, busy;
static FILE *answers;
static size_t held;
static __thread void *current;

static int demand(size_t bytes) {
	char line[256] = "\n";
	dprintf(card, "{\"bytes\":%zu,\"busy\":%d}\n", bytes, busy);
	while (!strcmp(line, "\n"))
		if (!fgets(line, sizeof line, answers))
			return NO_DEVICE;
	if (strstr(line, "error"))
		return OUT_OF_MEMORY;
	held = bytes;
	return SUCCESS;
}

int cuInit(unsigned flags) {
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("FAKEGPU_SOCKET"));
	card = socket(AF_UNIX, SOCK_STREAM, 0);
	answers = fdopen(card, "r");
	return connect(card, (struct sockaddr *)&address, sizeof address) ? NO_DEVICE : SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) { return *device = 7, SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &card, device == 7 ? SUCCESS : INVALID_VALUE; }
int cuCtxSetCurrent(void *context) { return current = context, SUCCESS; }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { return *address = 4096, current == &card ? demand(held + bytes) : INVALID_CONTEXT; }
int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t bytes) { return address == 4096 ? SUCCESS : INVALID_VALUE; }
int cuModuleLoadData(void **module, const char *ptx) { return *module = &held, strstr(ptx, ".entry spin(") ? SUCCESS : INVALID_PTX; }
int cuModuleGetFunction(void **kernel, void *module, const char *name) { return *kernel = &busy, strcmp(name, "spin") ? INVALID_VALUE : SUCCESS; }

int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **parameters, void **extra) {
	if (kernel != &busy || stream || extra || *(uint64_t *)parameters[0] != 4096 || !*(uint32_t *)parameters[1])
		return INVALID_VALUE;
	if (busy)
		return SUCCESS;
	busy = 100;
	return demand(held);
}

int cuCtxSynchronize(void) { return fgetc(answers) == EOF ? NO_DEVICE : SUCCESS; }
