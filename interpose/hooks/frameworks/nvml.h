// Makes NVML's figures of a device's memory agree with `cuMemGetInfo` inside this process, under a
// limit, oversubscription or sharing. Ollama and vLLM size themselves by those figures.
#pragma once

#include <string_view>

namespace spillway {

bool is_nvml(std::string_view path, std::string_view soname) noexcept;

/// Redirects the two versions of `nvmlDeviceGetMemoryInfo` in the way that loader/redirect.h
/// describes, unless a loaded copy of NVML has been redirected already. The caller must hold the
/// loader's lock on its list of modules.
void redirect_nvml() noexcept;

}  // namespace spillway
