#![allow(dead_code, unused_imports)]
mod arrays;
mod catalog;
mod error;
mod functions;
mod memory;
mod storage;
