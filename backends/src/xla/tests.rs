use insta::assert_snapshot;
use shardwright_graph::*;

use super::{ExportError, export};

const X: Axis = Axis { stride: 2, size: 4 };
const Y: Axis = Axis { stride: 1, size: 2 };

fn mesh() -> Mesh {
    Mesh::new([("x", 4), ("unit", 1), ("y", 2)])
}

fn split(axes: &[Axis]) -> Layout {
    Layout::new([axes.iter().copied().collect()])
}

/// A partitioned module from a vector of `size` in one layout to such a vector in another.
fn partitioned(mesh: Mesh, size: usize, layouts: [Layout; 2], run: impl Fn(&mut Builder, Value) -> Value) -> Module {
    on_devices(mesh, size, layouts, &[DeviceSet::ALL], run)
}

fn on_devices(
    mesh: Mesh,
    size: usize,
    [from, to]: [Layout; 2],
    sets: &[DeviceSet],
    run: impl Fn(&mut Builder, Value) -> Value,
) -> Module {
    let ty = Type::new(&[size], ElementType::I32);
    let mut b = Builder::new();
    let tile = b.parameter(from.tile_type(ty));
    let output = run(&mut b, tile);
    let device = b.finish(&[output]);
    let around = |op: Op, regions: Vec<Region>| {
        let mut b = Builder::new();
        let argument = b.parameter(ty);
        let result = b.node(op, &[argument], &[ty], regions, Attributes::EMPTY).get(0);
        b.finish(&[result])
    };
    let program = |&devices: &DeviceSet| DeviceProgram {
        devices,
        on_host: false,
        inputs: [(0, from)].into(),
        outputs: [(0, to)].into(),
    };
    let replica = around(Op::ParallelExecute(sets.iter().map(program).collect()), vec![device; sets.len()]);
    let mut main = Function::new("step", around(Op::Replicate(Axes::NONE), vec![replica]));
    main.arguments[0].sharding = Some(from.closed());
    main.results[0].sharding = Some(to.closed());
    let module = Module::new(mesh, main);
    verify(&module).unwrap();
    module
}

fn add_index(b: &mut Builder, tile: Value, axes: &[Axis]) -> Value {
    let index = b.op(Op::AxisIndex(axes.iter().copied().collect()), &[], Type::scalar(ElementType::I32));
    let index = b.broadcast(index, b.ty(tile).shape(), &[]);
    b.binary(BinaryOp::Add, tile, index)
}

/// The export, once it has been read back and found to compute what the partitioned module does.
#[track_caller]
fn check(module: &Module) -> String {
    let text = export(module).unwrap();
    let exported = read(&text).unwrap();
    verify(&exported).unwrap();
    let ty = module.main().body.ty(module.main().body.parameters()[0]);
    let numbers = Literal::from_integers(ty.element(), (0..ty.elements() as i128).map(|index| 100 * index));
    let inputs = [eval::Tensor::from_literal(&numbers, ty).unwrap()];
    let run = |module| eval::evaluate(module, &inputs).unwrap()[0].to_literal();
    assert_eq!(run(&exported), run(module));
    text
}

#[test]
fn main_is_one_manual_computation_over_all_axes() {
    let gather = |b: &mut Builder, tile| b.collective(CollectiveKind::AllGather(0), Y.into(), tile);
    let mut module = partitioned(mesh(), 16, [split(&[X, Y]), split(&[X])], gather);
    module.main_mut().arguments[0].donation = Donation::Aliased(0);
    assert_snapshot!(check(&module), @r#"
    module attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
      sdy.mesh @mesh = <["x"=4, "unit"=1, "y"=2]>
      func.func public @main(%arg0: tensor<16xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x", "y"}]>, jax.buffer_donor = true}) -> (tensor<16xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
        %0 = sdy.manual_computation(%arg0) in_shardings=[<@mesh, [{"x", "y"}]>] out_shardings=[<@mesh, [{"x"}]>] manual_axes={"x", "unit", "y"} (%1: tensor<2xi32>) {
          %2 = "stablehlo.all_gather"(%1) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = #stablehlo.replica_group_mesh_axes<mesh = @mesh, axes = [#stablehlo.axis_ref<name = "y">]>, all_gather_dim = 0 : i64, use_global_device_ids}> : (tensor<2xi32>) -> tensor<4xi32>
          sdy.return %2 : tensor<4xi32>
        } : (tensor<16xi32>) -> tensor<16xi32>
        return %0 : tensor<16xi32>
      }
    }
    "#);
}

#[test]
fn uneven_shapes_are_padded_and_sliced() {
    let module = partitioned(mesh(), 13, [split(&[Y, X]); 2], |b, tile| add_index(b, tile, &[Y, X]));
    assert_snapshot!(check(&module), @r#"
    module attributes {mhlo.num_partitions = 8 : i32, mhlo.num_replicas = 1 : i32} {
      sdy.mesh @mesh = <["x"=4, "unit"=1, "y"=2]>
      func.func public @main(%arg0: tensor<13xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"y", "x"}]>}) -> (tensor<13xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"y", "x"}]>}) {
        %0 = stablehlo.constant dense<0> : tensor<i32>
        %1 = stablehlo.pad %arg0, %0, low = [0], high = [3], interior = [0] : (tensor<13xi32>, tensor<i32>) -> tensor<16xi32>
        %2 = sdy.manual_computation(%1) in_shardings=[<@mesh, [{"y", "x"}]>] out_shardings=[<@mesh, [{"y", "x"}]>] manual_axes={"x", "unit", "y"} (%3: tensor<2xi32>) {
          %4 = stablehlo.partition_id : tensor<ui32>
          %5 = stablehlo.constant dense<2> : tensor<ui32>
          %6 = stablehlo.remainder %4, %5 : tensor<ui32>
          %7 = stablehlo.constant dense<2> : tensor<ui32>
          %8 = stablehlo.divide %4, %7 : tensor<ui32>
          %9 = stablehlo.constant dense<4> : tensor<ui32>
          %10 = stablehlo.multiply %6, %9 : tensor<ui32>
          %11 = stablehlo.add %10, %8 : tensor<ui32>
          %12 = stablehlo.convert %11 : (tensor<ui32>) -> tensor<i32>
          %13 = stablehlo.broadcast_in_dim %12, dims = [] : (tensor<i32>) -> tensor<2xi32>
          %14 = stablehlo.add %3, %13 : tensor<2xi32>
          sdy.return %14 : tensor<2xi32>
        } : (tensor<16xi32>) -> tensor<16xi32>
        %15 = stablehlo.slice %2 [0:13] : (tensor<16xi32>) -> tensor<13xi32>
        return %15 : tensor<13xi32>
      }
    }
    "#);
}

#[test]
fn sub_axes_at_the_boundary_get_a_finer_mesh() {
    let (major, minor) = X.split(2);
    let gather = |b: &mut Builder, tile| b.collective(CollectiveKind::AllGather(0), major.into(), tile);
    let text = check(&partitioned(mesh(), 8, [split(&[minor, major]), split(&[minor])], gather));
    assert!(text.contains(r#"sdy.mesh @mesh = <["x_0"=2, "x_1"=2, "y"=2]>"#), "{text}");
}

#[test]
fn device_ids_are_looked_up() {
    let mesh = Mesh { device_ids: [3, 1, 2, 0, 7, 4, 5, 6].into(), ..mesh() };
    let text = check(&partitioned(mesh, 8, [split(&[X, Y]), split(&[X])], |b, tile| {
        let tile = add_index(b, tile, &[X]);
        b.collective(CollectiveKind::AllGather(0), Y.into(), tile)
    }));
    assert!(text.contains("dense<[1, 0, 1, 0, 2, 3, 3, 2]>"), "{text}");
    assert!(text.contains("dense<[[3, 1], [2, 0], [7, 4], [5, 6]]>"), "{text}");
}

#[test]
fn tiles_in_another_device_order_are_permuted() {
    let ordered = split(&[X, Y]).with_order([1, 2, 3, 0, 5, 6, 7, 4].into());
    let text = check(&partitioned(mesh(), 8, [ordered; 2], |b, tile| add_index(b, tile, &[X, Y])));
    assert_eq!(text.matches("collective_permute").count(), 2);
}

#[test]
fn a_broadcast_becomes_permutes() {
    let listed = |groups: &[&[usize]]| Groups::Listed(groups.iter().map(|&group| group.into()).collect());
    for groups in [Groups::Axes(X.into()), listed(&[&[3], &[4]]), listed(&[&[5, 0, 2], &[1, 7, 6]])] {
        let broadcast = Op::Collective(Intern::new(Collective { kind: CollectiveKind::Broadcast, groups }));
        let module =
            partitioned(mesh(), 8, [split(&[X, Y]); 2], |b, tile| b.op(broadcast.clone(), &[tile], b.ty(tile)));
        assert!(!check(&module).contains("collective_broadcast"));
    }
}

#[test]
fn one_device_needs_no_axes() {
    let text = check(&partitioned(Mesh::default(), 4, [split(&[]); 2], |b, tile| add_index(b, tile, &[])));
    assert!(text.contains("sdy.manual_computation"), "{text}");
}

#[test]
fn an_elided_constant_stays_elided() {
    let elided = partitioned(mesh(), 8, [split(&[]); 2], |b, tile| b.constant(Literal::ELIDED, b.ty(tile)));
    assert!(export(&elided).unwrap().contains("dense_resource<__elided__> : tensor<8xi32>"));
}

#[test]
fn what_xla_cannot_run_is_an_error() {
    let halves = [DeviceSet::only(0..4), DeviceSet::only(4..8)];
    let two_programs = on_devices(mesh(), 8, [split(&[X]); 2], &halves, |_, tile| tile);
    assert_eq!(export(&two_programs), Err(ExportError::NoSpmdForm));

    let terms = split(&[]).with_unreduced(Y.into(), BinaryOp::Add);
    assert_eq!(export(&partitioned(mesh(), 8, [terms; 2], |_, tile| tile)), Err(ExportError::UnreducedPort));

    let crossing = [2, 3].map(|size| split(&[Axis { stride: 1, size }]));
    let crossed = partitioned(Mesh::new([("x", 6)]), 6, crossing, |b, tile| b.slice(tile, &[0], &[2]));
    assert_eq!(export(&crossed), Err(ExportError::NoCommonMesh));

    let unpartitioned = Module::new(mesh(), Function::new("main", Region::default()));
    assert_eq!(export(&unpartitioned), Err(ExportError::NotPartitioned));
}

#[test]
fn a_collective_of_several_tensors_is_one_of_a_buffer() {
    for kind in [CollectiveKind::AllGather(1), CollectiveKind::AllReduce(Combiner::Binary(BinaryOp::Add))] {
        let module = partitioned(mesh(), 48, [split(&[X, Y]); 2], |b, tile| {
            let operands = [b.reshape(tile, &[2, 3]), b.reshape(tile, &[3, 2])];
            let singles = operands.map(|operand| b.collective(kind, Y.into(), operand));
            let (op, types) = (b.definition(singles[0]).op.clone(), b.types(&singles));
            let results = b.node(op, &operands, &types, Vec::new(), Attributes::EMPTY);
            let [first, second] = [0, 1].map(|at| {
                let flat = b.reshape(results.get(at), &[types[at].elements()]);
                b.slice(flat, &[types[at].elements() - 6], &[6])
            });
            b.binary(BinaryOp::Subtract, first, second)
        });
        let exported = read(&export(&module).unwrap()).unwrap();
        exported.main().body.walk(&mut |_, node| assert!(node.results.len() == 1));
        let inputs = [eval::Tensor::from_integers(Type::new(&[48], ElementType::I32), (0..48).map(|at| at * at))];
        let [got, expected] =
            [exported, module].map(|module| eval::evaluate(&module, &inputs).unwrap()[0].to_integers());
        assert_eq!(got, expected);
    }
}
