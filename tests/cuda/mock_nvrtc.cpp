// Stands in for NVRTC. Its "machine code" is the source, which the mock driver compiles for the host.
#include <cstring>
#include <string>

using Program = std::string*;

extern "C" {
int nvrtcCreateProgram(Program* program, const char* source) { return *program = new std::string(source), 0; }
int nvrtcCompileProgram() { return 0; }
int nvrtcGetCUBINSize(Program program, size_t* size) { return *size = program->size() + 1, 0; }
int nvrtcGetCUBIN(Program program, char* code) { return strcpy(code, program->c_str()), 0; }
int nvrtcDestroyProgram(Program* program) { return delete *program, 0; }
}
