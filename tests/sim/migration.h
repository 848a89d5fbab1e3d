// Where each granule of managed and pageable memory lies, by the rules of NVIDIA's kernel driver
// (uvm_va_block.c in open-gpu-kernel-modules 580.95.05). A granule of such memory is a page here.
//
// The bytes themselves never move, and a range is widened to whole pages.
#pragma once

#include "tests/sim/machine.h"

namespace sim {

/// For a new managed allocation, whose pages lie nowhere until they are touched or prefetched.
void add_managed_pages(CUdeviceptr base, size_t bytes);

/// Frees the pages' memory, on the host and on every device.
void forget_pages(CUdeviceptr base, size_t bytes);

/// Pageable memory gets its pages when it is first advised or prefetched.
void add_pageable_pages(CUdeviceptr base, size_t bytes);

/// `where` is a device or CU_DEVICE_CPU. Advice moves and populates nothing.
void advise(CUdeviceptr base, size_t bytes, CUmem_advise advice, CUdevice where);
void prefetch(CUdeviceptr base, size_t bytes, CUdevice where);

/// Only for whole pages, whose contents are spoilt.
void discard(CUdeviceptr base, size_t bytes);

/// An access by work on `device`. It may fault, and so populate or move pages.
void touch(CUdeviceptr base, size_t bytes, CUdevice device);

/// A page that lies nowhere yet counts for the side on which an access would populate it.
bool lies_on_host(CUdeviceptr address);

/// When the page's last move ends, by the modelled clock. It is 0 for memory that can't move.
double arrival_of(CUdeviceptr address);

/// Linux tells the real driver when pageable memory is unmapped. The simulator has to look, before
/// it relies on what a device has free.
void return_chunks_of_unmapped_pages();

/// In bytes, for this process.
struct PageFigures {
  size_t preferring = 0;  ///< Advised to prefer the device.
  size_t resident = 0;    ///< Lying on the device.
  size_t unused = 0;      ///< Chunks of the device that are kept for pages which have left it.
  size_t host = 0;        ///< Memory of the host that the pages hold, for whichever device.
  size_t mapped = 0;      ///< The part of `host` that is in the CPU's page tables, and so in RSS.
};

PageFigures page_figures(CUdevice device);

}  // namespace sim
