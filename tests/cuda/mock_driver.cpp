// Stands in for NVIDIA's driver, cuBLAS and NCCL, on the host's memory and one thread.
//
// MOCK_GPUS is the number of GPUs, and MOCK_SM their compute capability. Kernels are compiled in the folder MOCK_FOLDER.
// Real machine code is accepted, and its kernels do nothing.
#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <vector>

using std::string, std::vector;

namespace {
const int INVALID = 1, NO_DEVICE = 100;

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// A context is the number of its GPU, plus one. Each allocation has its end and its context.
intptr_t current;
std::map<const char*, std::pair<const char*, intptr_t>> allocations;

bool is_on(intptr_t context, const void* start, size_t bytes) {
  auto after = allocations.upper_bound((const char*)start);
  if (after == allocations.begin()) return false;
  auto [end, owner] = (--after)->second;
  return owner == context && (const char*)start + bytes <= end;
}

// Work is done at once, unless a graph is being recorded.
using Graph = vector<std::function<int()>>;
Graph* recording;

int queue(std::function<int()> work) { return recording ? (recording->push_back(work), 0) : work(); }

int copy(bool is_valid, void* to, const void* from, size_t bytes) {
  return is_valid ? queue([=] { return memcpy(to, from, bytes), 0; }) : INVALID;
}

// The threads of a block that has barriers are coroutines.
struct Function { void* library; void (*entry)(void**); int parameters; intptr_t context; };
struct Thread { ucontext_t context; bool is_done; char stack[1 << 18]; };
ucontext_t scheduler;
Thread threads[256], *running;
void (*entry)(void**);
void** arguments;

void barrier() { swapcontext(&running->context, &scheduler); }
void run_thread() { entry(arguments), running->is_done = true; }
void begin(Thread& thread) {
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  thread.context.uc_link = &scheduler;
  thread.is_done = false;
  makecontext(&thread.context, run_thread, 0);
}

enum Type { I32, I64, F16, BF16, F32, F64, U8 };
const size_t WIDTHS[] = {4, 8, 2, 2, 4, 8, 1};
int math_mode;
const std::map<int, Type> BLAS_TYPES{{0, F32}, {1, F64}, {2, F16}, {14, BF16}};
const std::map<int, Type> NCCL_TYPES{{1, U8}, {2, I32}, {4, I64}, {6, F16}, {7, F32}, {8, F64}, {9, BF16}};

double load(Type type, const void* data, int64_t at) {
  switch (type) {
    case I32: return ((int32_t*)data)[at];
    case I64: return ((int64_t*)data)[at];
    case F16: return ((_Float16*)data)[at];
    case BF16: return __builtin_bit_cast(float, uint32_t(((uint16_t*)data)[at]) << 16);
    case F32: return ((float*)data)[at];
    default: return ((double*)data)[at];
  }
}

void store(Type type, void* data, int64_t at, double value) {
  const auto bits = __builtin_bit_cast(uint32_t, float(value));
  switch (type) {
    case I32: ((int32_t*)data)[at] = int64_t(value); break;
    case I64: ((int64_t*)data)[at] = value; break;
    case F16: ((_Float16*)data)[at] = value; break;
    case BF16: ((uint16_t*)data)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16; break;
    case F32: ((float*)data)[at] = value; break;
    default: ((double*)data)[at] = value;
  }
}

// NCCL's calls wait for the end of their group. Each rank has data for each other rank.
struct Rank { vector<Rank*>* all; int number; intptr_t context; std::map<int, std::deque<string>> inbox; };
struct Receive { Rank* rank; vector<int> senders; char* to; size_t bytes; Type type; };
vector<Receive> receives;
const int EVERYONE = -1;

int send(Rank* rank, int peer, const char* from, size_t bytes, size_t step) {
  for (Rank* other : *rank->all) {
    if (peer != EVERYONE && peer != other->number) continue;
    if (!is_on(rank->context, from + other->number * step, bytes)) return INVALID;
    other->inbox[rank->number].emplace_back(from + other->number * step, bytes);
  }
  return 0;
}

int sum(const char* from, char* to, size_t count, int type, int op, Rank* rank, bool scatters) {
  const size_t bytes = count * WIDTHS[NCCL_TYPES.at(type)];
  receives.push_back({rank, {}, to, bytes, NCCL_TYPES.at(type)});
  for (Rank* other : *rank->all) receives.back().senders.push_back(other->number);
  return op != 0 ? INVALID : send(rank, EVERYONE, from, bytes, scatters ? bytes : 0);
}
}  // namespace

extern "C" {
int cuInit() { return setting("MOCK_GPUS", 1) ? 0 : NO_DEVICE; }
int cuDeviceGetCount(int* count) { return *count = setting("MOCK_GPUS", 1), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal >= setting("MOCK_GPUS", 1); }
int cuDeviceGetAttribute(int* value, int attribute) {
  const int MAJOR = 75, MINOR = 76, sm = setting("MOCK_SM", 80);
  return *value = attribute == MAJOR ? sm / 10 : attribute == MINOR ? sm % 10 : 0, 0;
}
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, 0; }
int cuDevicePrimaryCtxRelease_v2() { return 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = current, 0; }
int cuCtxSetCurrent(intptr_t context) { return current = context, 0; }
int cuCtxSynchronize() { return recording ? INVALID : 0; }
int cuStreamCreate(intptr_t* stream) { return *stream = 16 * current, 0; }
int cuStreamDestroy_v2() { return 0; }
int cuStreamSynchronize() { return recording ? INVALID : 0; }

int cuStreamBeginCapture_v2(void* stream) { return stream ? (recording = new Graph, 0) : INVALID; }
int cuStreamEndCapture(void*, Graph** graph) { return *graph = recording, recording = nullptr, 0; }
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph) { return *executable = graph, 0; }
int cuGraphExecDestroy() { return 0; }
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphLaunch(Graph* graph) {
  for (auto& work : *graph)
    if (work()) return INVALID;
  return 0;
}

int cuMemAlloc_v2(char** start, size_t bytes) {
  *start = (char*)aligned_alloc(256, (bytes + 255) / 256 * 256);
  // What is read before it is written gives NaNs. Kernels that do nothing leave zeros, which end every loop.
  memset(*start, getenv("MOCK_SM") ? 0 : 0xff, bytes);
  allocations[*start] = {*start + bytes, current};
  return 0;
}
int cuMemFree_v2(char* start) { return free(start), !allocations.erase(start); }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t bytes) { return copy(is_on(current, to, bytes), to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t bytes) { return copy(is_on(current, from, bytes), to, from, bytes); }
int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes) {
  const bool is_apart = to + bytes <= from || from + bytes <= to;
  return copy(is_apart && is_on(current, to, bytes) && is_on(current, from, bytes), to, from, bytes);
}
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes) {
  return is_on(current, to, bytes) ? queue([=] { return memset(to, value, bytes), 0; }) : INVALID;
}

int cuModuleLoadData(void** module, const char* image) {
  if (!strncmp(image, "\177ELF", 4)) return *module = nullptr, 0;
  const string source = image, folder = getenv("MOCK_FOLDER");
  const string path = folder + "/" + std::to_string(std::hash<string>()(source));
  if (access((path + ".so").c_str(), F_OK)) {
    std::ofstream file(path + ".cpp");
    file << "#include \"" THREADS_HEADER "\"\n" << source;
    for (size_t at = 0; (at = source.find("void kernel", at)) != string::npos; at++)
      file << "EXPORT(" << source.substr(at + 5, source.find('(', at) - at - 5) << ")\n";
    file.close();
    if (system(("c++ -w -shared -fPIC -ffp-contract=off '" + path + ".cpp' -o '" + path + ".so'").c_str())) return INVALID;
  }
  *module = dlopen((path + ".so").c_str(), RTLD_NOW);
  return *module ? 0 : INVALID;
}
int cuModuleUnload() { return 0; }
int cuModuleGetFunction(Function** function, void* module, const char* name) {
  if (!module) return *function = new Function{nullptr, nullptr, 0, current}, 0;
  auto entry = (void (*)(void**))dlsym(module, (string("call_") + name).c_str());
  if (!entry) return INVALID;
  return *function = new Function{module, entry, *(int*)dlsym(module, (string("count_") + name).c_str()), current}, 0;
}

static int run_kernel(Function* function, unsigned blocks, unsigned size, vector<uint64_t> values) {
  vector<void*> given;
  for (auto& value : values) given.push_back(&value);
  auto &block = *(unsigned*)dlsym(function->library, "blockIdx"), &lane = *(unsigned*)dlsym(function->library, "threadIdx");
  *(void (**)())dlsym(function->library, "__syncthreads") = barrier;
  entry = function->entry, arguments = given.data();
  auto resume = [&] { running = &threads[lane], swapcontext(&scheduler, &running->context); };
  // Backwards, to show up a kernel that relies on the order of its threads.
  for (block = blocks; block--;) {
    lane = size - 1, begin(threads[lane]), resume();
    const bool has_barriers = !threads[lane].is_done;
    while (lane--) has_barriers ? (begin(threads[lane]), resume()) : entry(arguments);
    while (has_barriers && !threads[0].is_done)
      for (lane = size; lane--;) {
        if (threads[lane].is_done) return INVALID;
        resume();
      }
  }
  return 0;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned size, unsigned, unsigned, unsigned,
                   void*, void** given) {
  if (blocks == 0 || size == 0 || size > std::size(threads) || function->context != current) return INVALID;
  if (!function->library) return 0;
  // Pointers, and then two integers.
  vector<uint64_t> values(function->parameters);
  for (size_t at = 0; at < values.size(); at++) memcpy(&values[at], given[at], at + 2 < values.size() ? 8 : 4);
  return queue([=] { return run_kernel(function, blocks, size, values); });
}

int cublasCreate_v2(intptr_t* handle) { return *handle = current, 0; }
int cublasSetStream_v2() { return 0; }
int cublasSetMathMode(intptr_t, int mode) { return math_mode = mode, 0; }
int cublasSetWorkspace_v2(intptr_t handle, void* start, size_t bytes) { return !is_on(handle, start, bytes); }
int cublasDestroy_v2() { return 0; }
int cublasGemmStridedBatchedEx(intptr_t handle, int transpose_a, int transpose_b, int m, int n, int k, void* alpha,
                               void* a, int a_type, int lda, int64_t a_stride, void* b, int b_type, int ldb,
                               int64_t b_stride, void* beta, void* c, int c_type, int ldc, int64_t c_stride, int batch,
                               int compute) {
  const int COMPUTE_64F = 70, WIDE_REDUCTIONS = 16, INVALID_VALUE = 7;
  const Type input = BLAS_TYPES.at(a_type), scalar = compute == COMPUTE_64F ? F64 : F32;
  if (handle != current || a_type != b_type || (input == F64) != (scalar == F64) || load(scalar, beta, 0) != 0 ||
      lda < (transpose_a ? k : m) || ldb < (transpose_b ? n : k) || ldc < m || math_mode != WIDE_REDUCTIONS)
    return INVALID_VALUE;
  return queue([=, scale = load(scalar, alpha, 0)] {
    for (int64_t at = 0; at < batch; at++)
      for (int64_t column = 0; column < n; column++)
        for (int64_t row = 0; row < m; row++) {
          double total = 0;
          for (int64_t d = 0; d < k; d++)
            total += load(input, a, at * a_stride + (transpose_a ? d + row * lda : row + d * lda)) *
                     load(input, b, at * b_stride + (transpose_b ? column + d * ldb : d + column * ldb));
          store(BLAS_TYPES.at(c_type), c, at * c_stride + row + column * ldc, scale * total);
        }
    return 0;
  });
}

const char* ncclGetErrorString() { return "invalid usage"; }
int ncclCommInitAll(Rank** ranks, int count, const int* gpus) {
  auto all = new vector<Rank*>;
  for (int at = 0; at < count; at++) all->push_back(ranks[at] = new Rank{all, at, gpus[at] + 1, {}});
  return 0;
}
int ncclCommAbort() { return 0; }
int ncclSend(char* from, size_t count, int type, int peer, Rank* rank) {
  return send(rank, peer, from, count * WIDTHS[NCCL_TYPES.at(type)], 0);
}
int ncclRecv(char* to, size_t count, int type, int peer, Rank* rank) {
  return receives.push_back({rank, {peer}, to, count * WIDTHS[NCCL_TYPES.at(type)], U8}), 0;
}
int ncclAllGather(char* from, char* to, size_t count, int type, Rank* rank) {
  const size_t bytes = count * WIDTHS[NCCL_TYPES.at(type)];
  for (Rank* other : *rank->all) ncclRecv(to + other->number * bytes, count, type, other->number, rank);
  return send(rank, EVERYONE, from, bytes, 0);
}
int ncclAllReduce(char* from, char* to, size_t count, int type, int op, Rank* rank) {
  return sum(from, to, count, type, op, rank, false);
}
int ncclReduceScatter(char* from, char* to, size_t count, int type, int op, Rank* rank) {
  return sum(from, to, count, type, op, rank, true);
}
int ncclGroupStart() { return 0; }
int ncclGroupEnd() {
  for (auto& [rank, senders, to, bytes, type] : receives) {
    vector<double> totals(type == U8 ? 0 : bytes / WIDTHS[type]);
    for (int sender : senders) {
      auto& queue = rank->inbox[sender];
      if (queue.empty() || queue[0].size() != bytes || !is_on(rank->context, to, bytes)) return INVALID;
      memcpy(to, queue[0].data(), bytes), queue.pop_front();
      for (size_t at = 0; at < totals.size(); at++) store(type, to, at, totals[at] += load(type, to, at));
    }
  }
  return receives.clear(), 0;
}
}
